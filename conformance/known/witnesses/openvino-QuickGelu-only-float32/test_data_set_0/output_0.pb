
BYJ½D