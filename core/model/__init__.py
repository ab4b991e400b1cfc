"""The nouns of scheduling, as small frozen structs."""
