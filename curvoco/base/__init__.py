"""What every layer shares: pytrees, input checks and careful arithmetic."""
