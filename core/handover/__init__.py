"""Plans `moorage migrate`: what would differ in another system's place, and how to take it or give it back."""
