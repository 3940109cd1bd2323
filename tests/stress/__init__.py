"""Measures the promises that only a real process can show: urgency, bounded memory and linear growth."""
