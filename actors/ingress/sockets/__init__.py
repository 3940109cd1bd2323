"""The message protocol's door: a session, and the Unix and TCP sockets that carry it."""
