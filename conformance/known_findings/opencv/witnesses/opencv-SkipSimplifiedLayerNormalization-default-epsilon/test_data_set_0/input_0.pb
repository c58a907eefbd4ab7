BinputJx
¶¿h¤<½ªœ¾