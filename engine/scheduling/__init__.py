"""Every scheduling decision, as synchronous code with no I/O, library or clock in it."""
