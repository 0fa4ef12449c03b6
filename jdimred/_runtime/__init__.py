"""The host side: dtypes and devices, row buckets, streamed tables and batches."""
