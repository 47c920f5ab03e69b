"""`regatta.audit`: archived samples are scored again on the versions that they name."""
