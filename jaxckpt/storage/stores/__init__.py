"""In: a folder's path or a bucket's URL. Out: a `Store` of files, with one writer."""
