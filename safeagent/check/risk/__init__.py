"""The theorems that bound the chance of failure under noise."""
