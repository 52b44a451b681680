"""What a pool's processes exchange: worker records, pool state and commands, and the store that holds them."""
