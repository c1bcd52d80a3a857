"""Users' files -> rows (files.py) -> records (records.py) -> ids (encode.py) -> batches."""
