"""The objective of a model that `fully_shard` has spread over the ranks."""
