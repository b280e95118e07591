"""One subclassable trainer for every method, and the base classes that they share."""
