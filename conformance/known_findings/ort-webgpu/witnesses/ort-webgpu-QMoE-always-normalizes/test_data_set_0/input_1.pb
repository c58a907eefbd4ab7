Brouter_probsJõø½
[Õ>ðY8¿