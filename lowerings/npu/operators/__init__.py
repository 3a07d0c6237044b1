"""One module for each of the vendor's attention operators: what it takes, and its call."""
