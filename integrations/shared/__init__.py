"""What several dialects have in common. It knows none of them."""
