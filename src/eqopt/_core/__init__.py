"""What every optimizer shares: names, checks, casts, storage and sharding."""
