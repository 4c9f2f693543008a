"""What the rewrites of VAEs share."""
