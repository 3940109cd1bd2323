"""What the doors share: the models behind them, access, limits on connections and bytes, and listening."""
