"""Range reads and single-file uploads for any fsspec address, such as `s3://`, `gs://` and `https://`."""
