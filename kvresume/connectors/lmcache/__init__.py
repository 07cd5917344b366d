"""Host memory and the page folder, on LMCache's L1 allocator and L2 adapters."""
