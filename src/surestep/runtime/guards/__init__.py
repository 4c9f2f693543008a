"""What the fast path may assume about a model. Nothing here changes one."""
