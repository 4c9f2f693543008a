"""What each setting costs in quality and saves in time, beside plain diffusers."""
