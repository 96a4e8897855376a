"""Records and the words for their kinds. This package imports no other."""
