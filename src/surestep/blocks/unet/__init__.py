"""The blocks of UNets and of 2-D VAEs."""
