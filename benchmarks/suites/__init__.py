"""The fixed GPU workloads. Importing a suite registers them."""

from suites import decode, host, jobs, models, packed, plain, shapes, sparse, steps, variants  # noqa: F401
