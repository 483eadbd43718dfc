"""One module for each group of rows in the speed table."""
