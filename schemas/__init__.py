"""The public contract: requests, results, limits and errors."""
