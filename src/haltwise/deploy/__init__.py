"""What a fitted model needs in service: its certified plan, the saved format, runtimes, the audit and the report."""
