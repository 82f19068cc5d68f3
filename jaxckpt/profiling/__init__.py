"""`profile`, which shows where a function's memory goes, in a terminal or as a web page."""
