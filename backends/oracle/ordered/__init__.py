"""int8 ops on matrices in cuBLASLt's memory orders."""
