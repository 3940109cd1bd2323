"""`SyncEngine` and `SyncClient`, for callers that block."""
