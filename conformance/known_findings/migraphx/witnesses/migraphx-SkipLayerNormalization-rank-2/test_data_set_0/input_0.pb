
BinputJWK7LæK)KûKÍJıKÉK»KèKüJƒK