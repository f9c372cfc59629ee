"""WebShop (Yao et al., 2022) in text form, with no server and no Java."""
