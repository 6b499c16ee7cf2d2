"""From a conversation or a text to the token ids that a model reads."""
