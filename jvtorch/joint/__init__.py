"""The marker's, the effects' and the outcome's parameters as one vector, and its prior."""
