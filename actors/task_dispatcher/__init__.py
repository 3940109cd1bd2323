"""The task dispatcher, which gives out slots."""
