"""How the engines of one process share the machine's cores, with each other and with other work."""
