"""Host memory and the page folder, on LMCache's L1 manager and L2 adapter."""
