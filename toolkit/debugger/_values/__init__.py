"""Looking into values: their health, their shards, and filters over many of them."""
