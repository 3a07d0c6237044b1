"""The fixed GPU workloads. Importing a suite registers them."""

from suites import decode, models, packed, plain, sparse, variants  # noqa: F401
