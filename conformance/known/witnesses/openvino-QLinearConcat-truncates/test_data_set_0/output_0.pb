
BYJ
‚‘ˆWXsZz‰X