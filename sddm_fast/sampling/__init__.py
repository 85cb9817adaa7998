"""One sampling loop, and the methods, manifolds and energies that it runs."""
