"""One history for several drafters, through a store that outlives them."""
