"""When a worker should be recycled."""
