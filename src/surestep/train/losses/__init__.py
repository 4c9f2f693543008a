"""EasyAnimate's loss and the networks in it."""
