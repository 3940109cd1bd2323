"""The five actors, their supervisor and the doors that lead to them. Internal."""
