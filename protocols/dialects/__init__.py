"""Pure translations between HTTP APIs and the native messages. Internal."""
