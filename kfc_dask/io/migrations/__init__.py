"""All that is known of older storage formats."""
