
Brouter_probsJÐ±r±¨´õ²ß¯[± ²D³