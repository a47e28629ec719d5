__version__ = "0.6.0"

# Raise one of these when that layout changes, and teach `load` to read the earlier ones.
RESULT_FORMAT = 1
CHECKPOINT_FORMAT = 2
