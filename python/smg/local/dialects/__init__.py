"""One module for each engine whose protocol we speak, with the habits of its real servicer."""
