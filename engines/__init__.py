"""The mathematics: a request schema in, a result schema out."""
