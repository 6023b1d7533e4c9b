"""Rules that both back ends need, where both engines differ from eager."""
